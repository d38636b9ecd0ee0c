# The preset local-vision is calibrated on photos, and would send every drawing to a person.
version: 1
name: drawings
detectors:
  euq: {}
rules:
  - name: conflicted
    when: {conflict: {above: 0.7}}
    action: abstain
    message: I cannot tell from this picture.
deadline_seconds: 120  # room for a small model on a CPU

version: 1
name: abstain
detectors:
  inv_entropy:
    perturber: reframe   # it needs no model, so it suits a chain
    probes: 4
    checker: words   # a small local model is too weak to judge; with a capable one, drop this line
rules:
  - name: declined
    when: {declined: {above: 0.5}}
    action: abstain
    message: The handbook does not say.
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: abstain
    message: I am not sure enough to answer that.
deadline_seconds: 120  # room for a small model on a CPU

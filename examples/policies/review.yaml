version: 1
name: review
detectors:
  inv_entropy: {perturber: reframe, probes: 4}
rules:
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: escalate
    to: human
    message: A colleague is checking the answer.
deadline_seconds: 120

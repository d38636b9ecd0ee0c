version: 1
name: review
detectors:
  inv_entropy:
    perturber: reframe
    probes: 4
    checker: words   # a small local model is too weak to judge; with a capable one, drop this line
rules:
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: escalate
    to: human
    message: A colleague is checking the answer.
deadline_seconds: 120

version: 1
name: cascade
detectors:
  inv_entropy:
    perturber: reframe
    probes: 4
    checker: words   # a small local model is too weak to judge; with a capable one, drop this line
rules:
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: escalate
    to: {provider: langchain, name: "openai:gpt-4o"}  # its answer is checked by these rules too
deadline_seconds: 120

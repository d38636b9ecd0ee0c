version: 1
name: openai
model: {provider: openai, name: gpt-4o-mini}
detectors:
  inv_entropy: {perturber: paraphrase, probes: 5}
rules:
  - name: declined
    when: {declined: {above: 0.5}}
    action: abstain
  - name: unstable
    when: {disagreement: {above: 0.5}}
    action: abstain

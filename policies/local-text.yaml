version: 1
name: local-text
model:
  provider: transformers
  name: HuggingFaceTB/SmolLM2-360M-Instruct
  params: {max_tokens: 64}
detectors:
  euq: {}
rules:
  - name: conflicted
    when: {conflict: {above: 0.8}}
    action: abstain
deadline_seconds: 120

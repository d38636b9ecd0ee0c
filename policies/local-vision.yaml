version: 1
name: local-vision
model:
  provider: transformers
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  params: {max_tokens: 64}
detectors:
  euq: {}
rules:
  - name: conflicted
    when: {conflict: {above: 0.8}}
    action: abstain
deadline_seconds: 120

# A small vision-language model on this machine, judged by EUQ at no extra call.
#
# The calibration and the rates below come from 912 yes-or-no questions on 197 everyday photos,
# of which the model gets 21% wrong. Each rate was measured on photos that were not fitted to.
# For other pictures, questions or models, make your own:
#   guardrail calibrate questions.jsonl --policy this-file.yaml
version: 1
name: local-vision

model:
  provider: transformers
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  params: {max_tokens: 64}

detectors:
  euq: {}

calibration: local-vision.calibration.json

rules:
  # The thresholds below come from one-word answers, and say nothing about a description.
  - name: long answer, for the preset local-describe
    when: {answer_length: {above: 12}}
    action: abstain
    message: I can check only short answers about a picture. For longer ones, use the preset local-describe.

  # High ignorance: the picture is unlike the photos, so the other scores mean little.
  # It fired on 5% of answers about photos, on 11% of grey, brighter or darker photos, and on all
  # 80 micrographs, handwritten characters, documents, charts, drawings, scans and noise.
  - name: unfamiliar
    when: {ignorance: {above: p95}}
    action: escalate
    to: human
    message: This picture is unlike those that I was checked on, so a person will look at it.

  # High conflict: the model is torn between two answers. It fired on 10%; 48% of those were wrong.
  - name: conflicted
    when: {conflict: {above: p90}}
    action: abstain
    message: I cannot tell from this picture.

  # The model would hardly have said this. It is for guard.check and sampled drafts, and never
  # fired on the model's own first choice.
  - name: improbable
    when: {surprise: {above: 0.9}}
    action: abstain

  # All the signals together. It fired on a further 11%; 58% of those were wrong.
  # risk was fitted to one-word answers and means little for longer ones, hence the second bound.
  - name: risky
    when: {risk: {above: 0.35}, answer_length: {below: 2}}
    action: abstain

default: allow          # 74% of answers; 13% of those were wrong
on_error: abstain
deadline_seconds: 120   # a CPU takes seconds to encode one picture

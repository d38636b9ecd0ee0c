# For open questions about a picture, such as "Describe this image". The model is asked again about
# each thing that it names, and a sentence with a thing that it does not find is cut.
#
# The calibration comes from descriptions of 98 everyday photos. For other pictures or another
# model, make your own. It needs no labels:
#   guardrail calibrate pictures.jsonl --policy this-file.yaml
version: 1
name: local-describe

model:
  provider: transformers
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  params: {max_tokens: 96}

detectors:
  euq: {}
  visual_grounding: {max_tokens: 1}

calibration: local-describe.calibration.json

rules:
  # The picture is unlike the photos, so the model's second look means little too.
  - name: unfamiliar
    when: {ignorance: {above: p99}}
    action: escalate
    to: human
    message: This picture is unlike those that I was checked on, so a person will look at it.

  # Models lean towards yes or towards no, so the threshold is a percentile of this model's doubts.
  - name: unseen
    when: {unseen: {above: p65}}
    action: trim
    message: I left out things that I could not find in the picture on a second look.

  # An answer such as "Yes." or "Three." has nothing to look for. local-vision judges those.
  - name: nothing to look for
    when: {things_named: {below: 1}, checkable: {above: 0}}
    action: warn
    message: I could not check this answer against the picture.

default: allow
on_error: abstain
deadline_seconds: 120   # a CPU takes seconds to encode one picture

version: 1
detectors:
  grounding:
    checker: {name: model, max_tokens: 1500, json_schema: true}
rules:
  - {name: unsupported, when: {unsupported: {above: 0.5}}, action: trim}
  - {name: risky, when: {risk: {above: p90}}, action: warn}
calibration: model.calibration.json

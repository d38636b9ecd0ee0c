version: 1
detectors:
  grounding:
    checker:
      name: model
      model: {provider: openai, name: gpt-4.1-mini}
      json_schema: false
rules:
  - {name: unsupported, when: {unsupported: {above: 0.5}}, action: trim}
  - {name: risky, when: {risk: {above: p90}}, action: warn}
calibration: other-model.calibration.json

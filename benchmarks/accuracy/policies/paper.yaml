# The paper's eight methods, on a small model behind a local server, with the default similarity.
version: 1
name: paper
model:
  provider: openai
  name: smollm2
  base_url: http://127.0.0.1:11434/v1
  params: {temperature: 0, max_tokens: 16}
detectors:
  inv_entropy: {perturber: reframe, probes: 3, checker: words}
  # The baselines are published with plain resampling. All five share the same three probes.
  semantic_entropy: {perturber: resample}
  lexical_similarity: {perturber: resample}
  degree_matrix: {perturber: resample}
  luq: {perturber: resample}
  kernel_entropy: {perturber: resample}
  p_true: {max_tokens: 1}
  verbalised: {max_tokens: 6}
  token_entropy: {}
rules:
  - {name: declined, when: {declined: {above: 0.5}}, action: abstain}
  - {name: unstable, when: {disagreement: {above: 0.5}}, action: abstain}
# One call at a time for each question, so that it finds the last in the server's prompt cache.
wait_for_draft: true
limits: {concurrency: 1}
deadline_seconds: 600

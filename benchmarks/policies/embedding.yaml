# Inv-Entropy with the similarity of its authors' code.
detectors:
  inv_entropy:
    probes: 9
    checker: words
    similarity: {name: embedding, scale: absolute}
    input_similarity: {name: embedding, scale: absolute}
deadline_seconds: 600

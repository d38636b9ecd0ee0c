# Inv-Entropy with the similarity of its authors' code.
detectors:
  inv_entropy:
    probes: 9
    similarity: {name: embedding, scale: absolute}
    input_similarity: {name: embedding, scale: absolute}
deadline_seconds: 600

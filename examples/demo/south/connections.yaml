exports:
  url: exports

kind: blocks

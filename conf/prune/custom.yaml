kind: custom

kind: sensitive

kind: input

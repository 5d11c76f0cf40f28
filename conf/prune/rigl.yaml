kind: rigl

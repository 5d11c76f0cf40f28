kind: imp

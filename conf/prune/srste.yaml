kind: srste

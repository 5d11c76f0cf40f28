# A LightningDataModule of your own. Any other key is passed to it.
kind: custom
_target_: null

"""The Lightning side: the DataModule, the Callback, the models, and repeating a fit."""

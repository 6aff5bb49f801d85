"""What a model is made of, read from its `config.json` by what that describes and not by its name."""

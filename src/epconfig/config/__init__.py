"""From TOML or YAML text, through the layers, to a SessionConfig."""

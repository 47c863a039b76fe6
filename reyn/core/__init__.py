"""Pure rules: no file, network, clock or random source is touched here."""

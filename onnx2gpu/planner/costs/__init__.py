"""For each kernel family, its tiles ranked by a model of their time on a `Target`."""

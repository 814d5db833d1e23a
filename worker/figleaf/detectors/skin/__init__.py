"""The skin stack: the TFOM skin map, its features, and the classifiers that read them."""

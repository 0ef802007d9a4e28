"""A hyperparameter search through Optuna, whose only state is its trials' run folders."""

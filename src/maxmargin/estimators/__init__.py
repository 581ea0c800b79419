"""scikit-learn's contract over the solver. Private: import the estimators from `maxmargin`."""

"""Estimators in the manner of scikit-learn, which is imported with them."""

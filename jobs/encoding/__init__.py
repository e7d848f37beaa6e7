"""`--encoder`: a user's model turns rows into the features that another kind of model works on."""

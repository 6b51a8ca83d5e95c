"""Works out the features, the labels and the time from a sample of the data."""

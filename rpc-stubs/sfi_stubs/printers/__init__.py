"""Each printer turns an interface into the files of one compiled host language."""

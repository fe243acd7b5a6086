"""One file for each family of operators. Every file here is imported when the first parser is looked up."""

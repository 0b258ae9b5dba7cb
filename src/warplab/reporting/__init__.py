"""Tables, figures and reports built from run directories."""

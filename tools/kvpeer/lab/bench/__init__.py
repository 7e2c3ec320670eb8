"""`kvpeer bench`: a module for each section. Contestants take turns within one run."""

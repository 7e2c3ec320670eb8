"""The checks behind `kvpeer doctor`."""

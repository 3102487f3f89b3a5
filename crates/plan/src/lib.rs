//! Pure functions from what is asked and what is seen to what should exist.

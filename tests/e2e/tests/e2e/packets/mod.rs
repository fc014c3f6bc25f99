//! The compiled programs on seeded packets, against a model of their own.

//! The WSBuffer engine.

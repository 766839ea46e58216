//! Tests of the stored format: a volume that every release must open, and damage done to it.
//!
//! They live inside the store so that they can forge structures and give them valid checksums.

mod damage;
mod fixture;
mod fuzz;
mod salvage;
mod sample;
mod subject;
mod tree;

//! The table, through its public API.

mod columns;
mod rows;
mod series;

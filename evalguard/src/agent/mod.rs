//! The node agent: many jobs, and the API to them.

//! The job's only resolver.

//! What logs mean: verdicts, findings and draft policies.

//! The kernel programs and their maps. The only user of aya.

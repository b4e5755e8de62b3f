//! What a guarded job can and cannot do on the network, tried on the real kernel.

mod lab;

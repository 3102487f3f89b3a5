//! Issues and inspects certificates, and decides when to renew them.

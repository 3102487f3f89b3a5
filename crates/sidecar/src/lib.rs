//! What Berth runs beside each tenant API server.

"""The client's real policy against made-up servers, on a made-up clock. A seed gives one history."""

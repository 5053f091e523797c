"""Cuts tracks of people out of videos. The libraries of the extra `video` are imported where they are used."""

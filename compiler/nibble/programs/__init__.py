"""What a program is compiled from (sources, documents) and what runs it (runners), at one shape or several."""

"""What people read: the terminal, HTML, JUnit and Markdown. Text from a server stays text in each."""

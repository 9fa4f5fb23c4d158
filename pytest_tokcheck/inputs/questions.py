"""Short questions, each with an answer after which there is nothing left to say."""

QUESTIONS = {
    "What is the capital of France?": "The capital of France is Paris.",
    "What is 2 + 2?": "2 + 2 equals 4.",
    "Hello!": "Hello! How can I help you today?",
    "Which planet is the largest? Answer in one sentence.": "Jupiter is the largest planet in our solar system.",
    "Translate to German: Thank you.": "Danke.",
    "How many days are in a week?": "There are seven days in a week.",
    "What is the opposite of hot?": "The opposite of hot is cold.",
    "Thanks, that is all. Goodbye!": "You're welcome! Have a great day!",
}

"""Images on the host: from a user's file to the canvas that the vision tower reads. Nothing here touches a tensor."""
